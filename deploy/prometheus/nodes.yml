# The exporters to scrape. Edits take effect without a restart.
- targets: ["127.0.0.1:10835"]

# Labels become the nodes' labels, for rules and `select`:
# - targets: ["192.0.2.11:10835", "192.0.2.12:10835"]
#   labels: {rack: a1, fabric: infiniband}
