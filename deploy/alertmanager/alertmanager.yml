# No notification is sent until you configure the `operators` receiver below.
# To check an edit, run: amtool check-config FILE
route:
  receiver: operators
  group_by: [alertname] # a rack that loses power sends one notification, not one per node
  # The defaults, 30s and 5m, would delay the report of a dead node beyond a minute.
  group_wait: 5s
  group_interval: 10s
  repeat_interval: 12h

receivers:
  - name: operators
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/alerts
