# Tells nobody until `operators` is given a way to reach you. Check an edit with: amtool check-config FILE
route:
  receiver: operators
  group_by: [alertname] # a rack that loses power is one message
  # The defaults, 30s and 5m, would make a dead node wait longer than a minute.
  group_wait: 5s
  group_interval: 10s
  repeat_interval: 12h

receivers:
  - name: operators
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/alerts
