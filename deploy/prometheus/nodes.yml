# The exporters to scrape. Edits take effect without a restart.
- targets: ["127.0.0.1:10835"]

# A target's labels become its node's labels, which rules and a request's `select` can use:
# - targets: ["192.0.2.11:10835", "192.0.2.12:10835"]
#   labels: {rack: a1, fabric: infiniband}
