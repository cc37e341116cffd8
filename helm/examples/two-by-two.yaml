# The BF16 27B as two replicas of two cards, which may be on different nodes. Add --set image.cuda=YOUR_IMAGE.
# The ServiceMonitor needs the Prometheus operator.
models:
  - model: Qwen/Qwen3.8-27B
    replicas: 2
    gpus: 2
    # Each pod downloads its own copy. With shared storage, use {accessMode: ReadWriteMany, storageClass: ...}.
    weights:
      volume:
        emptyDir: {sizeLimit: 80Gi}
    runtimeClassName: nvidia
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    resources:
      requests: {cpu: 4, memory: 16Gi, ephemeral-storage: 80Gi}

logFormat: json
serviceMonitor:
  enabled: true
dashboard:
  enabled: true
