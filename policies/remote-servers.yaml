# Only the listed remote servers may be called, with TLS and credentials. Stdio servers are denied.
# Under `mcpward run`, do `mcpward ca install` first: TLS to the listed hosts is terminated.
name: Sanctioned remote servers
sources: [shadow_mcp]
action: block
shadow_mcp_disposition: block_all
shadow_mcp_allowed_urls:
  - https://mcp.example.com/mcp
http_servers:
  deny_http: true
  deny_sse: true
  force_authentication: true
