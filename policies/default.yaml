# The preset that the API uses when a request names none.
# Extend it with `preset: default`, or copy it to take entries out.
# Its values are those of Agent Runtime Security's preset of this name (MIT).
mode: enforce

# Refused whatever their arguments are.
tool_blocklist:
  - eval
  - shell_exec

# Arguments may name only these hosts. The internal ones are examples: put your own in their place.
block_egress: true
domain_allowlist:
  - api.internal.com

# Personal data is redacted in results. In arguments it is reported.
pii_action: warn

# Give your tools these capabilities under `tools`.
capability_policy:
  shell_exec: block
  network_send: warn

# For a call on which nothing above has a say.
default_action: warn
