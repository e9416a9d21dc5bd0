apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - http-route.yaml
patches:
  - patch: |-
      $patch: delete
      apiVersion: networking.k8s.io/v1
      kind: Ingress
      metadata: { name: coordinator }
