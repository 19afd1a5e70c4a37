# A preset for a support agent. It starts by only warning, so that service goes on.
# Extend it with `preset: customer-support`, or copy it to take entries out.
# Its values are those of Agent Runtime Security's preset of this name (MIT).
mode: warn

# Refused whatever their arguments are.
tool_blocklist:
  - admin_api
  - bulk_delete
  - delete_customer
  - delete_database
  - drop_table
  - eval
  - exec
  - export_all_customers
  - os_command
  - shell_exec
  - sudo

# Arguments may name only these hosts. The internal ones are examples: put your own in their place.
block_egress: true
domain_allowlist:
  - crm.company.com
  - helpdesk.company.com
  - mail.company.com
  - smtp.company.com
  - support.company.com

# And only paths within these folders.
file_path_allowlist:
  - /srv/support-exports
  - /tmp/support-safe

# Personal data is redacted in results. In arguments it counts as a reason to refuse the call.
pii_action: block

# Give your tools these capabilities under `tools`.
capability_policy:
  admin_action: block
  bulk_export: block
  credential_access: block
  database_delete: block
  filesystem_delete: block
  permission_change: block
  secret_access: block
  shell_exec: block
  database_write: warn
  email_send: warn
  filesystem_write: warn
  network_send: warn

# For a call on which nothing above has a say.
default_action: warn
