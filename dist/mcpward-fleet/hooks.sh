# It waits for its settings, and for `systemctl enable --now mcpward-fleet`.
installed() {
    manage daemon-reload
}

upgraded() {
    manage try-restart mcpward-fleet.service
}

removing() {
    manage disable --now mcpward-fleet.service
}

purged() {
    rm -rf /var/lib/mcpward-fleet /var/lib/private/mcpward-fleet
}
