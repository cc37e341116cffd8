# k3s on one machine with no GPU, behind the Traefik that k3s brings. The image is imported, not pulled:
#   docker build --target cpu -t ballast:cpu . && docker save ballast:cpu | sudo k3s ctr images import -
image:
  cpu: ballast:cpu
  pullPolicy: Never

models:
  - model: Qwen/Qwen3.5-0.8B
    flags: {max-model-len: 32768, max-num-seqs: 8}
    weights: {size: 10Gi}
    # An upgrade runs two workers for a while, so the machine needs room for both.
    resources:
      requests: {cpu: 500m, memory: 3Gi}
      limits: {memory: 4Gi}

router:
  replicas: 1
  resources:
    requests: {cpu: 100m}

ingress:
  enabled: true
