# An example. A failed proof goes to its owner, and everything else to the pool's operators.
# The owners are warmpool's defaults; one that has no route here goes to the operators too.
route:
  receiver: operators
  group_by: [alertname, template]
  routes:
    - matchers: [alertname = WarmpoolProofFailed]
      group_by: [owner, proof, template]
      group_wait: 0s
      routes:
        - {matchers: [owner = platform], receiver: platform}
        - {matchers: [owner = storage], receiver: storage}
        - {matchers: [owner = runtime], receiver: runtime}
        - {matchers: [owner = identity], receiver: identity}
        - {matchers: [owner = network], receiver: network}

# A pool that cannot refill also runs dry and misses its budget. The cause is page enough.
inhibit_rules:
  - source_matchers: [alertname = WarmpoolRefillFailing]
    target_matchers: ['alertname =~ "WarmpoolPoolExhausted|WarmpoolBudgetBurn.*"']
    equal: [job, template]

receivers:
  - {name: operators, webhook_configs: [url: "https://alerts.example/operators"]}
  - {name: platform, webhook_configs: [url: "https://alerts.example/platform"]}
  - {name: storage, webhook_configs: [url: "https://alerts.example/storage"]}
  - {name: runtime, webhook_configs: [url: "https://alerts.example/runtime"]}
  - {name: identity, webhook_configs: [url: "https://alerts.example/identity"]}
  - {name: network, webhook_configs: [url: "https://alerts.example/network"]}
