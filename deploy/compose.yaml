# One GPU box: vLLM and a worker that dials out. See docs/operations.md.
name: inference-worker

services:
  generation-server:
    image: vllm/vllm-openai:latest # Pin the version that you have tested.
    command: ["${MODEL_ID:?set MODEL_ID}", --port=8001]
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["models:/root/.cache/huggingface"]
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
    restart: unless-stopped

  worker:
    build: ..
    depends_on: [generation-server] # So the server is stopped only after the worker has drained.
    environment:
      BACKEND_URL: ${BACKEND_URL:?set BACKEND_URL}
      API_KEY: ${API_KEY:?set API_KEY}
      HF_TOKEN: ${HF_TOKEN:-}
      INFERENCE_SERVER_URL: http://generation-server:8001
      MAX_PARALLEL_REQUESTS: auto
      DRAIN_TIMEOUT: "120"
      STATUS_ADDRESS: 0.0.0.0:9400
    ports: ["127.0.0.1:9400:9400"]
    volumes: ["cache:/cache"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 140s # Keep this above DRAIN_TIMEOUT.
    restart: unless-stopped

volumes:
  models:
  cache:
