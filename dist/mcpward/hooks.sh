installed() {
    if command -v systemd-sysusers >/dev/null; then systemd-sysusers mcpward.conf; fi
    if command -v systemctl >/dev/null; then systemctl --quiet enable mcpward.service; fi
    manage start mcpward.service
}

upgraded() {
    manage try-restart mcpward.service
}

removing() {
    manage stop mcpward.service
    if command -v systemctl >/dev/null; then systemctl --quiet disable mcpward.service; fi
    mcpward ca uninstall || true
}

purged() {
    # The worker may still relay a response. Clients that run keep their bundles in /run until the host restarts.
    manage kill --signal=KILL mcpward.service 2>/dev/null
    rm -rf /var/lib/mcpward
    rmdir /run/mcpward/database /run/mcpward 2>/dev/null || true
    if getent passwd mcpward >/dev/null; then userdel mcpward || true; fi
}
