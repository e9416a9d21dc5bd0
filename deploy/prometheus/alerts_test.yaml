# Run with: promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy fleet is silent, also beside a dead target that is not ours
    interval: 1m
    input_series:
      - { series: 'coordinator_workers{job="c", instance="c1", model="small"}', values: 1x30 }
      - { series: 'worker_ready{job="w", instance="w1"}', values: 1x30 }
      - { series: 'up{job="c", instance="c1"}', values: 1x30 }
      - { series: 'up{job="w", instance="w1"}', values: 1x30 }
      - { series: 'up{job="printer", instance="p1"}', values: 0x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 30m, exp_samples: [] }

  - name: all workers are dead and the coordinator has restarted
    interval: 1m
    input_series:
      - { series: 'coordinator_workers{job="c", instance="c1", model="small"}', values: 1x10 stale }
      - { series: 'worker_ready{job="w", instance="w1"}', values: 1x10 stale }
      - { series: 'up{job="c", instance="c1"}', values: 1x30 }
      - { series: 'up{job="w", instance="w1"}', values: 1x10 0x19 }
    alert_rule_test:
      - { alertname: NoModelIsServed, eval_time: 13m, exp_alerts: [] }
      - alertname: NoModelIsServed
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No coordinator reports a model. All workers or all coordinators are down.
      - alertname: TargetIsDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: w, instance: w1 }
            exp_annotations: { summary: w1 does not answer Prometheus. }

  - name: one of two models does not come back after a restart
    interval: 1m
    input_series:
      - { series: 'coordinator_workers{instance="c1", model="small"}', values: 1x30 }
      - { series: 'coordinator_workers{instance="c1", model="large"}', values: 1x10 stale }
    alert_rule_test:
      - { alertname: NoModelIsServed, eval_time: 17m, exp_alerts: [] }
      - alertname: ModelVanished
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: critical, model: large }
            exp_annotations:
              summary: large was served within a day, and no coordinator knows it now.

  - name: a coordinator dies, and the other has no worker
    interval: 1m
    input_series:
      - { series: 'coordinator_workers{job="c", instance="c1", model="small"}', values: 1x10 stale }
      - { series: 'coordinator_workers{job="c", instance="c2", model="small"}', values: 0x30 }
      - { series: 'up{job="c", instance="c1"}', values: 1x10 0x19 }
    alert_rule_test:
      - alertname: TargetIsDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: warning, job: c, instance: c1 }
            exp_annotations: { summary: c1 does not answer Prometheus. }
      - alertname: ModelHasNoWorker
        eval_time: 17m
        exp_alerts:
          - exp_labels: { severity: critical, model: small }
            exp_annotations: { summary: No worker serves small. }
