groups:
  - name: inference-worker
    rules:
      - alert: WorkerNotReady
        expr: worker_ready == 0
        for: 20m # Longer than loading a model and probing it.
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes no work. Its /readyz says why."
      - alert: WorkerFailsRequests
        expr: >-
          sum by (instance) (rate(worker_requests_total{outcome="error"}[10m]))
          / sum by (instance) (rate(worker_requests_total[10m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} fails over 5% of its requests."
      - alert: GenerationServerUnstable
        expr: increase(worker_continuations_total[30m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "The server behind {{ $labels.instance }} keeps breaking off answers."
      - alert: WorkerThrottled
        expr: 0 < worker_slots_usable < worker_slots_total
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is held back by overload or a dead replica."
      - alert: WorkerLinkFlaps
        expr: increase(worker_reconnects_total[15m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps losing its coordinator."
      - alert: ModelHasNoWorker
        expr: sum by (model) (coordinator_workers) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No worker serves {{ $labels.model }}."
      # A restarted coordinator has no series for a model until one of its workers connects.
      - alert: NoModelIsServed
        expr: absent(coordinator_workers)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No coordinator reports a model. All workers or all coordinators are down."
      - alert: ModelVanished
        expr: >-
          count by (model) (last_over_time(coordinator_workers[1d]))
          unless count by (model) (coordinator_workers)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} was served within a day, and no coordinator knows it now."
      # Our targets are known by their metrics, whatever their scrape job is called.
      - alert: TargetIsDown
        expr: >-
          up == 0 and on (job, instance)
          (last_over_time(worker_ready[1d]) or last_over_time(coordinator_workers[1d]))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer Prometheus."
      - alert: QueueDoesNotEmpty
        expr: sum by (model) (coordinator_requests_queued) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} keep waiting. Add workers."
