apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: { app.kubernetes.io/name: coordinator }
  ports:
    - { name: http, port: 8000, targetPort: http }
