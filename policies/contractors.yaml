# Applies to one group only, and is lifted for one of its members until a date.
audience:
  - group: contractors

server:
  tools:
    "*":
      deny_list: [write_file, remove_file]

grants:
  - audience: [{user: migration}]
    until: "2030-01-31"
    reason: moving the archive
