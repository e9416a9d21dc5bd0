# One per model. A worker that is scaled down gets SIGTERM, and drains.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: { name: worker }
  minReplicaCount: 1 # Without a worker, only a declared model has a queue to scale on.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: # Loading a model takes minutes, so give GPUs back slowly.
          stabilizationWindowSeconds: 600
          policies: [{ type: Pods, value: 1, periodSeconds: 180 }]
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Each coordinator reports its own share, so the sum is the fleet's.
        query: >-
          sum(coordinator_requests_queued{model="HuggingFaceTB/SmolLM2-360M-Instruct"})
          + sum(coordinator_requests_running{model="HuggingFaceTB/SmolLM2-360M-Instruct"})
        ignoreNullValues: "false" # Missing series are an error, not an idle fleet to shrink.
        threshold: "24" # Requests per worker: three quarters of MAX_PARALLEL_REQUESTS.
