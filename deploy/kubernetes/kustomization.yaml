# Workers and the coordinators that they dial. See docs/operations.md and docs/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - worker
  - coordinator
  # - autoscaling  # Needs KEDA and Prometheus.
# components: [gateway]  # A Gateway API route instead of the Ingress.
images:
  - name: inference-worker
    newName: registry.example.com/inference-worker # Where you pushed the Dockerfile's image.
    newTag: 0.2.0
