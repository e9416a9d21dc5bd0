apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: coordinator }
  template:
    metadata:
      labels: { app.kubernetes.io/name: coordinator }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      terminationGracePeriodSeconds: 150 # Keep this above the pause plus the drain.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: coordinator }
      containers:
        - name: coordinator
          image: inference-worker
          args: [coordinator]
          env:
            - { name: COORDINATOR_ADDRESS, value: "0.0.0.0:8000" }
            - { name: WORKER_API_KEYS_FILE, value: /keys/worker }
            - { name: CLIENT_API_KEYS_FILE, value: /keys/client }
            - { name: REDIS_URL, value: "redis://valkey:6379" }
            - { name: COORDINATOR_DRAIN_TIMEOUT, value: "120" }
            - { name: LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 8000 }
          lifecycle:
            preStop: # Lets the Service stop sending requests before the drain refuses them.
              exec: { command: [sleep, "5"] }
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - name: keys
          secret: { secretName: inference-keys }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: coordinator }
