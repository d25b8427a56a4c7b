global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: skerry
    static_configs:
      - targets:
          - api:7430
          - controller:7431
          - credential:7432
          - e2b:7433
          - vm:7434
          - template:7435
          - volume:7436
          - network:7437
          - dataplane:7438
          - gateway:7439
