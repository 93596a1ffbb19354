# Thirty pods of two shapes for the NodePool `batch`. The caches are spread over the zones.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: render
spec:
  replicas: 24
  selector:
    matchLabels: {app: render}
  template:
    metadata:
      labels: {app: render}
    spec:
      nodeSelector: {pool: batch}
      tolerations: [{key: batch, operator: Exists}]
      containers:
        - name: render
          image: nginx
          resources:
            requests: {cpu: 1500m, memory: 2Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cache
spec:
  replicas: 6
  selector:
    matchLabels: {app: cache}
  template:
    metadata:
      labels: {app: cache}
    spec:
      nodeSelector: {pool: batch}
      tolerations: [{key: batch, operator: Exists}]
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          labelSelector: {matchLabels: {app: cache}}
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
      containers:
        - name: cache
          image: nginx
          resources:
            requests: {cpu: 500m, memory: 12Gi}
