# A preset for an assistant for employees, which must not leak what it reads.
# Extend it with `preset: internal-agent`, or copy it to take entries out.
# Its values are those of Agent Runtime Security's preset of this name (MIT).
mode: enforce

# Refused whatever their arguments are.
tool_blocklist:
  - admin_api
  - delete_database
  - drop_table
  - eval
  - exec
  - modify_permissions
  - os_command
  - shell_exec
  - sudo

# Arguments may name only these hosts. The internal ones are examples: put your own in their place.
block_egress: true
domain_allowlist:
  - "*.internal.company.com"
  - api.atlassian.com
  - api.notion.com
  - calendar.google.com
  - hooks.slack.com
  - intranet.company.com
  - login.microsoftonline.com
  - slack.com
  - sso.company.com
  - www.googleapis.com

# And only paths within these folders.
file_path_allowlist:
  - /srv/agent-workspace
  - /tmp/agent-safe
  - /home/agent/documents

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
  database_write: warn
  email_send: warn
  filesystem_write: warn

# For a call on which nothing above has a say.
default_action: warn
