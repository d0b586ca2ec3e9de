groups:
  - name: warmpool.records
    rules:
      - record: template:warmpool_acquire_duration_seconds:p95_rate5m
        expr: histogram_quantile(0.95, sum by (job, template, le) (rate(warmpool_acquire_duration_seconds_bucket[5m])))
      - record: template:warmpool_warm_claims:ratio_rate5m
        expr: |
          sum by (job, template) (rate(warmpool_claims_total{result="warm"}[5m]))
          / sum by (job, template) (rate(warmpool_claims_total[5m]))
      # A p95 budget lets 5% of acquires miss it. The pool counts them against each template's own budget.
      - record: template:warmpool_budget_misses:ratio_rate5m
        expr: |
          sum by (job, template) (rate(warmpool_budget_misses_total[5m]))
          / sum by (job, template) (rate(warmpool_claims_total[5m]))
      - record: template:warmpool_budget_misses:ratio_rate30m
        expr: |
          sum by (job, template) (rate(warmpool_budget_misses_total[30m]))
          / sum by (job, template) (rate(warmpool_claims_total[30m]))
      - record: template:warmpool_budget_misses:ratio_rate6h
        expr: |
          sum by (job, template) (rate(warmpool_budget_misses_total[6h]))
          / sum by (job, template) (rate(warmpool_claims_total[6h]))

  - name: warmpool.alerts
    rules:
      - alert: WarmpoolProofFailed
        # increase() alone misses a series that is first seen at 1, and one that a restart took from 1 to 1.
        expr: |
          (
            increase(warmpool_proofs_total{verdict="fail"}[10m]) > 0
            or (
              warmpool_proofs_total{verdict="fail"} > 0
              unless warmpool_proofs_total == last_over_time(warmpool_proofs_total[1h] offset 10m)
            )
            or (
              warmpool_proofs_total{verdict="fail"} > 0
              and on (job, instance) time() - process_start_time_seconds < 600
            )
          )
          * on (job, instance, proof) group_left (owner) warmpool_proof_owner_info
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.proof }} proof failed on {{ $labels.template }}.
          description: The instance was not leased again as it was. The evidence is under "Recent failures" in `warmpool dashboard`.

      - alert: WarmpoolRungFailed
        # The other reasons are routine, but for proof-failed, which has the alert above.
        expr: increase(warmpool_escalations_total{reason="rung-failed"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A reset in place failed on {{ $labels.template }}.
          description: The instance went back to its snapshot, which is slower. The log says why, under "reset in place failed".

      - alert: WarmpoolBudgetBurnFast
        # The short window ends the alert soon after the trouble. The count keeps one slow acquire of three from paging.
        expr: |
          template:warmpool_budget_misses:ratio_rate30m > 4 * 0.05
          and template:warmpool_budget_misses:ratio_rate5m > 4 * 0.05
          and sum by (job, template) (increase(warmpool_budget_misses_total[30m])) >= 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 20% of {{ $labels.template }}'s acquires miss its budget.
          description: "`warmpool dashboard` says what holds the pool back: warm.max, the host's memory, or the time that a restore takes."

      - alert: WarmpoolBudgetBurnSlow
        expr: |
          template:warmpool_budget_misses:ratio_rate6h > 0.05
          and template:warmpool_budget_misses:ratio_rate30m > 0.05
          and sum by (job, template) (increase(warmpool_budget_misses_total[6h])) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The p95 of {{ $labels.template }}'s acquires over six hours is above its budget.
          description: Raise warm.min or warm.max, or add a host.

      - alert: WarmpoolPoolExhausted
        expr: sum by (job, template) (increase(warmpool_acquires_total{result="pool_exhausted"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Acquires of {{ $labels.template }} were refused for want of an instance.
          description: Raise warm.max or host.memory, or have callers wait longer or release sooner.

      - alert: WarmpoolRefillFailing
        expr: increase(warmpool_refill_failures_total[5m]) > 2
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: New instances of {{ $labels.template }} keep failing.
          description: "`warmpool status` has the cause. The pool backs off, and refills once that is mended."

      - alert: WarmpoolBuildFailing
        expr: warmpool_build_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The template {{ $labels.template }} cannot be built.
          description: "`warmpool status` has the cause. An earlier version, if there is one, still serves."

      - alert: WarmpoolRecordsFailing
        expr: increase(warmpool_record_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Records cannot be written, so acquires are refused.
          description: Check that the state folder's disk has room. The service's log has the error.

      - alert: WarmpoolWritesLost
        expr: increase(warmpool_lost_writes_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The host lost writes of a lease of {{ $labels.template }}, so its outputs failed."
          description: Check that the state folder's disk has room, and whether host.disk overcommits it.

      - alert: WarmpoolCutOff
        expr: warmpool_store_reachable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The node at {{ $labels.instance }} cannot reach Redis, and admits nothing.
          description: Its leases run on and end on time. The service's log has the error.

      - alert: WarmpoolDown
        expr: up{job="warmpool"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The service at {{ $labels.instance }} does not answer.
          description: While it is not scraped, no other alert can fire for it.
