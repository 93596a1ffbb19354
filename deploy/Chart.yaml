apiVersion: v2
name: machinist
description: Creates, rolls, heals, scales and retires the machines under a Kubernetes cluster
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
