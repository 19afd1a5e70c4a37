# Refuses a caller's third identical tool call in a row, for a minute.
loop_breaker:
  threshold: 3
  retry_after: 60s
