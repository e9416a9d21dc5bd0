apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No replicas field, so that applying this file does not undo `kubectl scale` or an autoscaler.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # A surge would need a spare GPU.
  selector:
    matchLabels: { app.kubernetes.io/name: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9400" }
    spec:
      terminationGracePeriodSeconds: 150 # Keep this above DRAIN_TIMEOUT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        # A native sidecar (Kubernetes 1.29 or later) is stopped only after the worker has drained.
        - name: generation-server
          restartPolicy: Always
          image: vllm/vllm-openai:latest # Pin the version that you have tested.
          args: [HuggingFaceTB/SmolLM2-360M-Instruct, --host=127.0.0.1, --port=8001]
          env:
            - { name: HOME, value: /cache }
            - { name: USER, value: worker } # torch asks, and the image does not know this uid.
            - { name: HF_HOME, value: /cache/huggingface }
          resources:
            requests: { cpu: "2", memory: 8Gi } # Raise these with the model's size.
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            runAsGroup: 0 # The image lets this group write where vLLM needs to.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm }
      containers:
        - name: worker
          image: inference-worker
          env:
            - { name: BACKEND_URL, value: "ws://coordinator:8000" }
            - { name: API_KEY_FILE, value: /keys/worker }
            - { name: INFERENCE_SERVER_URL, value: "http://127.0.0.1:8001" }
            - { name: MAX_PARALLEL_REQUESTS, value: "32" }
            - { name: DRAIN_TIMEOUT, value: "120" }
            - { name: STATUS_ADDRESS, value: "0.0.0.0:9400" }
            - { name: LOG_FORMAT, value: json }
          ports:
            - { name: status, containerPort: 9400 }
          startupProbe:
            httpGet: { path: /healthz, port: status }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: status }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: status }
            periodSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: keys, mountPath: /keys, readOnly: true }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
        - name: keys
          secret:
            secretName: inference-keys
            items: [{ key: worker, path: worker }]
