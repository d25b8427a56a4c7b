# docs/observability.md says what to do about each. No rule depends on the name of a job, so any
# scrape configuration will do. Test them with: promtool test rules alerts.test.yml
groups:
  - name: skerry-creates
    rules:
      - alert: SkerryCreatesFailing
        expr: |
          sum(increase(skerry_sandbox_creates_total{skerry_outcome="failed"}[10m]))
            / sum(increase(skerry_sandbox_creates_total[10m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of creates fail"

      # The limits of these two suit Firecracker. Emulation is about ten times slower.
      - alert: SkerryCreatesSlow
        expr: |
          histogram_quantile(0.9, sum by (le) (
            rate(skerry_sandbox_create_duration_seconds_bucket{skerry_vmm!=""}[10m])
          )) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One create in ten takes more than 2 s

      - alert: SkerryCreatePhaseSlow
        expr: |
          histogram_quantile(0.9, sum by (le, skerry_phase) (rate(
            skerry_sandbox_create_phase_duration_seconds_bucket{skerry_phase!~"template|fetch|volume|boot"}[10m]
          ))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One create in ten spends more than 1 s in {{ $labels.skerry_phase }}

      # It is silent where no node keeps warm slots, and with too few creates to judge by.
      - alert: SkerryPoolHitRateLow
        expr: |
          sum(increase(skerry_sandbox_creates_total{skerry_outcome="warm"}[30m]))
            / (sum(increase(skerry_sandbox_creates_total{skerry_outcome=~"warm|spare|miss"}[30m])) >= 30)
            < 0.5
          and on () sum(max_over_time(skerry_node_warm_slots[1d])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of creates find a warm slot

  - name: skerry-capacity
    rules:
      - alert: SkerryOutOfCapacity
        expr: sum(increase(skerry_sandbox_creates_total{skerry_outcome="no_capacity"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Creates are being refused because no node has room

      # Of the nodes that take sandboxes.
      - alert: SkerryMemoryNearlyAllocated
        expr: |
          sum(skerry_node_memory_allocated_bytes and (skerry_node_connected > skerry_node_draining))
            / sum(skerry_node_memory_capacity_bytes and (skerry_node_connected > skerry_node_draining))
            > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the nodes' memory is allocated"

      - alert: SkerryDiskNearlyFull
        expr: max by (skerry_node) (skerry_node_disk_used_bytes / skerry_node_disk_capacity_bytes) > 0.85
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The pool of node {{ $labels.skerry_node }} is {{ $value | humanizePercentage }} full

      - alert: SkerryNodeLost
        expr: max by (skerry_node) (skerry_node_lost) == 1
        labels: {severity: critical}
        annotations:
          summary: Node {{ $labels.skerry_node }} is lost

      - alert: SkerryDrainStuck
        expr: |
          sum by (skerry_node) (skerry_sandboxes{skerry_node!=""})
            and on (skerry_node) skerry_node_draining == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.skerry_node }} is draining and still has {{ $value }} sandboxes

  - name: skerry-egress
    rules:
      # Some denials are usual, so these two compare ten minutes with the day before them.
      - alert: SkerryEgressDenialsSurging
        expr: |
          sum(rate(skerry_egress_decisions_total{skerry_decision="deny"}[10m])) > 1
            > 5 * avg_over_time(sum(rate(skerry_egress_decisions_total{skerry_decision="deny"}[10m]))[1d:10m] offset 1h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Egress is denied more than five times as often as usual

      - alert: SkerrySecretUseSurging
        expr: |
          sum(rate(skerry_secret_uses_total{skerry_outcome="used"}[10m])) > 1
            > 5 * avg_over_time(sum(rate(skerry_secret_uses_total{skerry_outcome="used"}[10m]))[1d:10m] offset 1h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Secrets are used more than five times as often as usual

      - alert: SkerrySecretsWithheld
        expr: |
          sum by (instance, skerry_outcome) (
            increase(skerry_secret_uses_total{skerry_outcome=~"unavailable|unaudited"}[5m])
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: The gateway at {{ $labels.instance }} refuses secrets ({{ $labels.skerry_outcome }})

  - name: skerry-services
    rules:
      - alert: SkerryServiceDown
        expr: |
          (up == 0) * on (job, instance) group_left (skerry_service)
            topk by (job, instance) (1, last_over_time(skerry_service_ready[1d]))
          or skerry_service_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.skerry_service }} at {{ $labels.instance }} is down or not ready"

      - alert: SkerryNoLeader
        expr: absent(skerry_controller_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so no sandbox can be created or changed

      # The second half finds a method's first such error, which has no earlier sample to rise from.
      - alert: SkerryInternalErrors
        expr: |
          sum by (skerry_service, rpc_method) (
            increase(skerry_calls_total{rpc_status=~"INTERNAL|UNKNOWN|DATA_LOSS"}[10m]) > 0
            or (
              skerry_calls_total{rpc_status=~"INTERNAL|UNKNOWN|DATA_LOSS"}
                unless last_over_time(skerry_calls_total[1h] offset 10m)
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rpc_method }} fails inside {{ $labels.skerry_service }}"

      # In the last fifth of its life, by when it should have been renewed, and its last 30 days.
      - alert: SkerryCertificateExpiring
        expr: |
          skerry_certificate_expiry_seconds - time() < 30 * 86400
            < (skerry_certificate_expiry_seconds - skerry_certificate_start_seconds) / 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The {{ $labels.skerry_certificate }} certificate of {{ $labels.skerry_service }}
            at {{ $labels.instance }} has {{ $value | humanizeDuration }} left
