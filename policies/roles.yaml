# What each role may use, on MCP traffic and in a model's replies. A caller without a role gets nothing.
roles:
  reader:
    allowed_tools: [read_file]
    allowed_resources: ["notes://*"]
    allowed_domains: [docs.example.com]
  editor:
    allowed_tools: ["*_file"]
    blocked_tools: [remove_file]

# Under `run`, `exec` and `proxy`.
bindings:
  - {group: editors, role: editor}
  - {cgroup: /system.slice/report-bot.service, role: reader, agent: report-bot}

# At the gateway. Put the digest of a key of your own here: printf %s "$KEY" | sha256sum
virtual_keys:
  "sha256:0000000000000000000000000000000000000000000000000000000000000000": reader
