# For clusters that still run ingress-nginx, which is retired. Prefer the route in ../gateway.
# Any proxy needs the same: websockets, no buffering, long timeouts.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: coordinator
  annotations:
    # Workers' websockets stay open for months, and an answer that is not streamed is silent.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-buffering: "off" # Or tokens would arrive in lumps.
    nginx.ingress.kubernetes.io/proxy-body-size: 16m
spec:
  ingressClassName: nginx
  tls:
    - hosts: [inference.example.com]
      secretName: inference-tls
  rules:
    - host: inference.example.com
      http:
        paths: # /metrics and the status page stay inside the cluster.
          - path: /v1
            pathType: Prefix
            backend: { service: { name: coordinator, port: { name: http } } }
          - path: /workers/work
            pathType: Exact
            backend: { service: { name: coordinator, port: { name: http } } }
