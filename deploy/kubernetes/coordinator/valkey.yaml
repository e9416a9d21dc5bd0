# Stored responses, background jobs, usage and drains.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: valkey
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 5Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: valkey
spec:
  replicas: 1
  strategy: { type: Recreate } # Two at once would split the fleet.
  selector:
    matchLabels: { app.kubernetes.io/name: valkey }
  template:
    metadata:
      labels: { app.kubernetes.io/name: valkey }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          # Below the memory limit, so that a full server refuses writes and is not killed.
          args: [valkey-server, --save, "", --appendonly, "yes", --dir, /data, --maxmemory, 1536mb]
          ports:
            - { name: redis, containerPort: 6379 }
          readinessProbe:
            exec: { command: [valkey-cli, ping] }
            periodSeconds: 2
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: valkey }
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  selector: { app.kubernetes.io/name: valkey }
  ports:
    - { name: redis, port: 6379, targetPort: redis }
---
# Conversations pass through it, and it has no password.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: valkey
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: valkey }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: coordinator }
