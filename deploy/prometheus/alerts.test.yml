# Each alert is shown silent on healthy figures, and firing on others. Samples are a minute apart.
rule_files: [alerts.yml]
tests:
  - name: failures count across replicas, and a caller's own mistakes do not
    input_series:
      - {series: 'skerry_sandbox_creates_total{instance="a", skerry_outcome="warm"}', values: 0+6x60}
      - {series: 'skerry_sandbox_creates_total{instance="a", skerry_outcome="refused"}', values: 0+3x60}
      - {series: 'skerry_sandbox_creates_total{instance="b", skerry_outcome="failed"}', values: 0x30 1+1x29}
      - {series: 'skerry_sandbox_creates_total{instance="b", skerry_outcome="no_capacity"}', values: 0x20 1x39}
    alert_rule_test:
      - {eval_time: 30m, alertname: SkerryCreatesFailing}
      - eval_time: 50m
        alertname: SkerryCreatesFailing
        exp_alerts:
          - {exp_labels: {severity: critical}, exp_annotations: {summary: 10% of creates fail}}
      - {eval_time: 20m, alertname: SkerryOutOfCapacity}
      - eval_time: 22m
        alertname: SkerryOutOfCapacity
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Creates are being refused because no node has room}

  - name: creates slow down, and the phase is named
    input_series:
      - {series: 'skerry_sandbox_create_duration_seconds_bucket{skerry_vmm="firecracker", le="0.1"}', values: 0+10x30 300x29}
      - {series: 'skerry_sandbox_create_duration_seconds_bucket{skerry_vmm="firecracker", le="4"}', values: 0+10x60}
      - {series: 'skerry_sandbox_create_duration_seconds_bucket{skerry_vmm="firecracker", le="+Inf"}', values: 0+10x60}
      - {series: 'skerry_sandbox_create_duration_seconds_bucket{error_type="UNAVAILABLE", le="+Inf"}', values: 0+10x60}
      - {series: 'skerry_sandbox_create_phase_duration_seconds_bucket{skerry_phase="disk", le="0.1"}', values: 0+10x30 300x29}
      - {series: 'skerry_sandbox_create_phase_duration_seconds_bucket{skerry_phase="disk", le="4"}', values: 0+10x60}
      - {series: 'skerry_sandbox_create_phase_duration_seconds_bucket{skerry_phase="disk", le="+Inf"}', values: 0+10x60}
      - {series: 'skerry_sandbox_create_phase_duration_seconds_bucket{skerry_phase="fetch", le="4"}', values: 0+1x60}
      - {series: 'skerry_sandbox_create_phase_duration_seconds_bucket{skerry_phase="fetch", le="+Inf"}', values: 0+1x60}
    alert_rule_test:
      - {eval_time: 30m, alertname: SkerryCreatesSlow}
      - {eval_time: 30m, alertname: SkerryCreatePhaseSlow}
      - eval_time: 55m
        alertname: SkerryCreatesSlow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: One create in ten takes more than 2 s}
      - eval_time: 55m
        alertname: SkerryCreatePhaseSlow
        exp_alerts:
          - exp_labels: {severity: warning, skerry_phase: disk}
            exp_annotations: {summary: One create in ten spends more than 1 s in disk}

  - name: pools fall behind, which creates that no pool can serve do not affect
    input_series:
      - {series: 'skerry_sandbox_creates_total{skerry_outcome="warm"}', values: 0+1x120}
      - {series: 'skerry_sandbox_creates_total{skerry_outcome="miss"}', values: 0x60 3+3x59}
      - {series: 'skerry_sandbox_creates_total{skerry_outcome="unpooled"}', values: 0+50x120}
      - {series: 'skerry_node_warm_slots{skerry_node="one"}', values: 2x60 0x59}
    alert_rule_test:
      - {eval_time: 60m, alertname: SkerryPoolHitRateLow}
      - eval_time: 110m
        alertname: SkerryPoolHitRateLow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Only 25% of creates find a warm slot}

  - name: misses are no fault where pools are off
    input_series:
      - {series: 'skerry_sandbox_creates_total{skerry_outcome="warm"}', values: 0x60}
      - {series: 'skerry_sandbox_creates_total{skerry_outcome="miss"}', values: 0+5x60}
      - {series: 'skerry_node_warm_slots{skerry_node="one"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 60m, alertname: SkerryPoolHitRateLow}

  - name: a drain takes a node's room away, and does not finish
    input_series:
      - {series: 'skerry_node_connected{skerry_node="one"}', values: 1x60}
      - {series: 'skerry_node_connected{skerry_node="two"}', values: 1x60}
      - {series: 'skerry_node_draining{skerry_node="one"}', values: 0x60}
      - {series: 'skerry_node_draining{skerry_node="two"}', values: 0x20 1x39}
      - {series: 'skerry_node_memory_capacity_bytes{skerry_node="one"}', values: 100x60}
      - {series: 'skerry_node_memory_capacity_bytes{skerry_node="two"}', values: 100x60}
      - {series: 'skerry_node_memory_allocated_bytes{skerry_node="one"}', values: 95x60}
      - {series: 'skerry_node_memory_allocated_bytes{skerry_node="two"}', values: 10x60}
      - {series: 'skerry_sandboxes{skerry_node="one", skerry_state="running"}', values: 19x60}
      - {series: 'skerry_sandboxes{skerry_node="two", skerry_state="running"}', values: 2x60}
    alert_rule_test:
      - {eval_time: 20m, alertname: SkerryMemoryNearlyAllocated}
      - eval_time: 35m
        alertname: SkerryMemoryNearlyAllocated
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 95% of the nodes' memory is allocated}
      - {eval_time: 45m, alertname: SkerryDrainStuck}
      - eval_time: 55m
        alertname: SkerryDrainStuck
        exp_alerts:
          - exp_labels: {severity: warning, skerry_node: two}
            exp_annotations: {summary: Node two is draining and still has 2 sandboxes}

  - name: a pool fills
    input_series:
      - {series: 'skerry_node_disk_capacity_bytes{skerry_node="one"}', values: 100x20}
      - {series: 'skerry_node_disk_used_bytes{skerry_node="one"}', values: 80x10 90x9}
    alert_rule_test:
      - {eval_time: 10m, alertname: SkerryDiskNearlyFull}
      - eval_time: 20m
        alertname: SkerryDiskNearlyFull
        exp_alerts:
          - exp_labels: {severity: critical, skerry_node: one}
            exp_annotations: {summary: The pool of node one is 90% full}

  - name: a lost node is one alert through a change of leader, and then no controller leads
    input_series:
      - {series: 'skerry_node_lost{instance="a", skerry_node="one"}', values: 0x4 1x5 stale}
      - {series: 'skerry_node_lost{instance="b", skerry_node="one"}', values: _x10 1x9 stale}
      - {series: 'skerry_controller_leader{instance="a"}', values: 1x10 stale _x8 0x10}
      - {series: 'skerry_controller_leader{instance="b"}', values: 0x9 1x9 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: SkerryNodeLost}
      - eval_time: 10m
        alertname: SkerryNodeLost
        exp_alerts:
          - exp_labels: {severity: critical, skerry_node: one}
            exp_annotations: {summary: Node one is lost}
      - {eval_time: 15m, alertname: SkerryNoLeader}
      - eval_time: 25m
        alertname: SkerryNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No controller leads, so no sandbox can be created or changed"}

  - name: steady denials and use of secrets are usual, and a surge is not
    input_series:
      - {series: 'skerry_egress_decisions_total{skerry_decision="deny"}', values: 0+120x120 15600+1200x29}
      - {series: 'skerry_egress_decisions_total{skerry_decision="allow"}', values: 0+9000x150}
      - {series: 'skerry_secret_uses_total{skerry_outcome="used"}', values: 0+120x120 15600+1200x29}
    alert_rule_test:
      - {eval_time: 30m, alertname: SkerryEgressDenialsSurging}
      - {eval_time: 2h, alertname: SkerryEgressDenialsSurging}
      - {eval_time: 2h, alertname: SkerrySecretUseSurging}
      - eval_time: 2h20m
        alertname: SkerryEgressDenialsSurging
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Egress is denied more than five times as often as usual}
      - eval_time: 2h20m
        alertname: SkerrySecretUseSurging
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Secrets are used more than five times as often as usual}

  - name: a lease lapses, which a secret's own rate limit is not
    input_series:
      - {series: 'skerry_secret_uses_total{instance="a", skerry_outcome="rate_limited"}', values: 0+5x20}
      - {series: 'skerry_secret_uses_total{instance="a", skerry_outcome="unavailable"}', values: 0x10 1x9}
    alert_rule_test:
      - {eval_time: 10m, alertname: SkerrySecretsWithheld}
      - eval_time: 12m
        alertname: SkerrySecretsWithheld
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, skerry_outcome: unavailable}
            exp_annotations: {summary: The gateway at a refuses secrets (unavailable)}

  - name: one service dies and one never starts, beside a target that is not Skerry's
    input_series:
      - {series: 'up{job="any", instance="a"}', values: 1x10 0x19}
      - {series: 'skerry_service_ready{job="any", instance="a", skerry_service="api"}', values: 1x10 stale}
      - {series: 'up{job="any", instance="b"}', values: _x10 1x20}
      - {series: 'skerry_service_ready{job="any", instance="b", skerry_service="vm"}', values: _x10 0x20}
      - {series: 'up{job="other", instance="c"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 12m, alertname: SkerryServiceDown}
      - eval_time: 30m
        alertname: SkerryServiceDown
        exp_alerts:
          - exp_labels: {severity: critical, job: any, instance: a, skerry_service: api}
            exp_annotations: {summary: api at a is down or not ready}
          - exp_labels: {severity: critical, job: any, instance: b, skerry_service: vm}
            exp_annotations: {summary: vm at b is down or not ready}

  - name: a method's first internal error is seen, and so is a later one
    input_series:
      - {series: 'skerry_calls_total{skerry_service="api", rpc_method="Get", rpc_status="NOT_FOUND"}', values: 0+9x60}
      - {series: 'skerry_calls_total{skerry_service="api", rpc_method="Get", rpc_status="INTERNAL"}', values: _x10 1x29 2x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: SkerryInternalErrors}
      - eval_time: 11m
        alertname: SkerryInternalErrors
        exp_alerts: &internal
          - exp_labels: {severity: warning, skerry_service: api, rpc_method: Get}
            exp_annotations: {summary: Get fails inside api}
      - {eval_time: 35m, alertname: SkerryInternalErrors}
      - {eval_time: 45m, alertname: SkerryInternalErrors, exp_alerts: *internal}

  - name: a certificate of 100 minutes is not renewed, beside one with years to go
    input_series:
      - {series: 'skerry_certificate_start_seconds{instance="a", skerry_service="api", skerry_certificate="identity"}', values: 0x100}
      - {series: 'skerry_certificate_expiry_seconds{instance="a", skerry_service="api", skerry_certificate="identity"}', values: 6000x100}
      - {series: 'skerry_certificate_start_seconds{instance="a", skerry_service="api", skerry_certificate="authority"}', values: -900000000x100}
      - {series: 'skerry_certificate_expiry_seconds{instance="a", skerry_service="api", skerry_certificate="authority"}', values: 90000000x100}
    alert_rule_test:
      - {eval_time: 80m, alertname: SkerryCertificateExpiring}
      - eval_time: 90m
        alertname: SkerryCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, skerry_service: api, skerry_certificate: identity}
            exp_annotations: {summary: The identity certificate of api at a has 10m 0s left}
