# The FP8 27B on one card of 48 GB or more. Add --set image.cuda=YOUR_IMAGE.
models:
  - model: Qwen/Qwen3.8-27B-FP8
    gpus: 1
    flags: {max-model-len: 131072}
    weights: {size: 60Gi}
    # No request starts until this worker has stopped and the next has loaded, so it hands its requests over early.
    drainSeconds: 10
    runtimeClassName: nvidia
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    resources:
      requests: {cpu: 2, memory: 8Gi}
