apiVersion: v2
name: ballast
description: Ballast, an LLM server, as replicated routers in front of the workers of one or more models
type: application
version: 0.2.0
kubeVersion: ">=1.27.0-0"
