# A change applies within a second. `mcpward policy suggest` drafts an allow list from what has run,
# and /usr/share/doc/mcpward/policies has examples.
name: This host
