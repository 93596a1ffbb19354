image:
  # No public registry holds the image. docs/install.md says how to build it.
  repository: machinist
  # Empty for the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
# For example [{name: registry-login}].
imagePullSecrets: []

# One leads, and the others stand by.
replicas: 2

# The APIs to install and serve: gardener, cluster-api, openstack, provisioner and nodepool. "*" is all, and serves them
# only on machinist's own CRDs. Naming one, as in [gardener], serves it on someone else's CRDs too: stop their controller
# first. Only nodepool can run beside its upstream.
# Add autoscaler, as in ["*", autoscaler], to stand in for the Cluster Autoscaler.
controllers: ["*"]

# Its other flags go in extraArgs. See docs/autoscaler.md.
autoscaler:
  statusNamespace: kube-system
  statusConfigMapName: cluster-autoscaler-status

# The API groups of Cluster API providers, whose objects the manager may read, make and delete.
providerGroups: [bootstrap.cluster.x-k8s.io, controlplane.cluster.x-k8s.io, infrastructure.cluster.x-k8s.io]

# Stand in for machine-controller-manager in the release's namespace. See docs/take-over.md.
takeOver: false

crds:
  # A CRD that exists and is not this release's is left alone. `helm template`, and so Argo CD, cannot see that: set
  # this to false there if the CRDs are someone else's.
  install: true

# Refuse a bad value in an annotation, and warn of a stray machinist/ key. See docs/gitops.md.
admissionPolicies:
  enabled: true

# The mark on this installation's VMs. Empty for the uid of kube-system. Set it before the first Machine, and keep it.
installation: ""

# The namespaces to serve beside the release's own. They must exist. Whoever can write a MachineClass and a Machine in
# one of them can join a node to the cluster.
namespaces: []
allNamespaces: false
# Namespaces whose Secrets any class may use.
secretNamespaces: []

# The cluster that the machines join, if it is not this one.
target:
  # A Secret whose key `kubeconfig` leads there. New credentials in it need no restart.
  kubeconfigSecret: ""
  # The machines join no cluster.
  none: false
  # Install nothing but a ServiceAccount with the rights that the manager needs in a target cluster.
  rbacOnly: false

# Drivers by the name that classes give as their provider. One with an image runs as a sidecar.
#   acme:
#     address: unix:///run/machinist/acme.sock
#     image: example.com/acme-driver:1
#     args: [--listen=unix:///run/machinist/acme.sock]
#     env: []
#     resources: {}
drivers: {}
# A Secret with ca.crt, tls.crt and tls.key, for drivers that are not sidecars.
driverTLSSecret: ""

# A simulated cloud, as the driver `sim`, for a try-out. Its Nodes run nothing.
sim:
  enabled: false
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

# For the manager and its sidecars. The pod itself, this cluster's API server and its Services are never proxied.
proxy:
  http: ""
  https: ""
  noProxy: ""

log:
  format: json
  level: info

# More flags for `machinist run`, such as --never-force-drain.
extraArgs: []

metrics:
  port: 8080
  # These two need the Prometheus Operator's CRDs.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

resources:
  requests: {cpu: 50m, memory: 128Mi}
  limits: {memory: 512Mi}

priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations:
  - {key: CriticalAddonsOnly, operator: Exists}
  - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
affinity:
  nodeAffinity:
    # A simulated Node would only pretend to run the pod.
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: machinist/simulated, operator: DoesNotExist}]
    # On a machine that it manages, it would have to drain itself.
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            - {key: node.gardener.cloud/machine-name, operator: DoesNotExist}
            - {key: karpenter.sh/provisioner-name, operator: DoesNotExist}
            - {key: machinist.dev/nodeclass, operator: DoesNotExist}
# Empty to spread over nodes and zones where it can.
topologySpreadConstraints: []
hostAliases: []
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
