# Name your own Gateway and host. Its listener holds the certificate, and must allow websockets.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: coordinator
spec:
  parentRefs:
    - { name: gateway, sectionName: https }
  hostnames: [inference.example.com]
  rules:
    - matches: # /metrics, /admin and the status page stay inside the cluster.
        - path: { type: PathPrefix, value: /v1 }
        - path: { type: Exact, value: /workers/work }
      # No limit: workers' websockets stay open for months, and a long answer takes minutes.
      timeouts: { request: 0s }
      backendRefs:
        - { name: coordinator, port: 8000 }
