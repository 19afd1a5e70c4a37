# A preset for an agent that reaches internal tools through MCP.
# Extend it with `preset: mcp-server`, or copy it to take entries out.
# Its values are those of Agent Runtime Security's preset of this name (MIT).
mode: enforce

# Refused whatever their arguments are.
tool_blocklist:
  - admin_api
  - create_user
  - delete_database
  - drop_table
  - eval
  - exec
  - modify_permissions
  - os_command
  - reset_password
  - shell_exec
  - subprocess_run
  - sudo
  - system_call

# Arguments may name only these hosts. The internal ones are examples: put your own in their place.
block_egress: true
domain_allowlist:
  - "*.internal.company.com"
  - api.atlassian.com
  - api.internal.company.com
  - api.notion.com
  - db.internal.company.com
  - hooks.slack.com
  - intranet.company.com
  - slack.com

# And only paths within these folders.
file_path_allowlist:
  - /srv/mcp
  - /tmp/mcp-safe
  - /home/agent/workspace

# Personal data is redacted in results. In arguments it is reported.
pii_action: warn

# Give your tools these capabilities under `tools`.
capability_policy:
  admin_action: block
  bulk_export: block
  credential_access: block
  database_delete: block
  filesystem_delete: block
  network_send: block
  permission_change: block
  secret_access: block
  shell_exec: block
  webhook_call: block
  database_write: warn
  email_send: warn
  filesystem_write: warn

# For a call on which nothing above has a say.
default_action: warn
