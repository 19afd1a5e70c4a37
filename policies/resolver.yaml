# For roles that are kept in Redis, OPA or Vault. The environment says which, and where.
roles: {}

# Without a virtual key, the resolver is asked about the role that a binding gives, or else the user.
bindings:
  - {group: analysts, role: analyst}
