# A violation normally blocks one message, and the session goes on. Here it also ends a program.
name: End the offender
# The client asked for something that it must not.
server:
  on_violation: kill_client
  tools:
    "*":
      deny_list: ["remove_*", "delete_*", "drop_*"]
# The server sent something that it must not.
on_violation: kill_server
forbidden_tool_response_patterns:
  - "-----BEGIN [A-Z ]*PRIVATE KEY-----"
