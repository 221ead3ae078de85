apiVersion: v2
name: kvtier
description: A tiered KV-cache daemon on each node, for the LLM workers there
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
