{{/* src/cluster/rbac/needed.rs lists the same rights, and a test holds the two together. */}}

{{- define "machinist.rules.secrets" }}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, patch]}
{{- end }}

{{/* For `machinist plan`, which has no way to the cloud. The manager does without. */}}
{{- define "machinist.rules.instance-types" }}
- {apiGroups: [""], resources: [configmaps], verbs: [get, create, patch]}
{{- end }}

{{- define "machinist.rules.gardener" }}
- apiGroups: [machine.sapcloud.io]
  resources: [machineclasses, machinedeployments]
  verbs: [get, list, watch, patch]
- apiGroups: [machine.sapcloud.io]
  resources: [machinesets, machines]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [machine.sapcloud.io]
  resources: [machinedeployments/status, machinesets/status, machines/status]
  verbs: [patch]
# Some clusters ask for this when a child's owner reference blocks its owner's deletion.
- apiGroups: [machine.sapcloud.io]
  resources: [machinedeployments/finalizers, machinesets/finalizers]
  verbs: [update]
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- include "machinist.rules.secrets" . }}
{{- end }}

{{- define "machinist.rules.cluster-api" }}
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [get, list, watch, patch]
# Some clusters ask for the right to delete a health check of whoever makes the Cluster its owner.
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments, machinehealthchecks]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [cluster.x-k8s.io]
  resources: [machinesets, machines]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters/status, machinedeployments/status, machinehealthchecks/status, machinesets/status, machines/status]
  verbs: [patch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments/finalizers, machinesets/finalizers, machines/finalizers]
  verbs: [update]
- {apiGroups: [cluster.x-k8s.io], resources: [machinedrainrules], verbs: [list, watch]}
# For a Cluster's kubeconfig.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
{{- with .Values.providerGroups }}
- {apiGroups: {{ toJson . }}, resources: ["*"], verbs: [get, list, watch, create, patch, delete]}
{{- end }}
- apiGroups: [machine.sapcloud.io]
  resources: [machineclasses, machinedeployments, machines]
  verbs: [get, list, watch, patch]
- {apiGroups: [machine.sapcloud.io], resources: [machinetemplates], verbs: [get, list, watch]}
- {apiGroups: [machine.sapcloud.io], resources: [machinetemplates/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- include "machinist.rules.secrets" . }}
{{- end }}

{{- define "machinist.rules.openstack" }}
- apiGroups: [extensions.gardener.cloud]
  resources: [infrastructures, controlplanes, workers]
  verbs: [get, list, watch, patch]
- apiGroups: [extensions.gardener.cloud]
  resources: [infrastructures/status, controlplanes/status, workers/status]
  verbs: [patch]
- apiGroups: [machine.sapcloud.io]
  resources: [machineclasses, machinedeployments]
  verbs: [get, list, watch, create, patch, delete]
- {apiGroups: [machine.sapcloud.io], resources: [machines], verbs: [get, list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [secrets], verbs: [get, list, watch, create, patch, delete]}
{{- end }}

{{- define "machinist.rules.nodepool" }}
- apiGroups: [machine.sapcloud.io]
  resources: [machineclasses, machinedeployments, machines]
  verbs: [get, list, watch, patch]
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- include "machinist.rules.secrets" . }}
{{- end }}

{{- define "machinist.rules.provisioner" }}
- {apiGroups: [machine.sapcloud.io], resources: [machineclasses], verbs: [create]}
{{- include "machinist.rules.nodepool" . }}
{{- end }}

{{/* For objects without a namespace, whose events go to default. */}}
{{- define "machinist.rules.events" }}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}

{{- define "machinist.rules.lease" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ ternary "machine-controller-manager, machine-controller" (include "machinist.name" .) .Values.takeOver }}]
  verbs: [get, update]
{{- end }}

{{- define "machinist.rules.cluster" }}
# To see that a served namespace is being deleted; and kube-system's uid is the default installation.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
  {{- if not .Values.allNamespaces }}
  {{- $names := include "machinist.namespaces" . | fromJsonArray }}
  resourceNames: {{ ternary (append $names "kube-system" | uniq) $names (empty .Values.installation) | toJson }}
  {{- end }}
{{- if include "machinist.apis" . | fromJsonArray | has "openstack" }}
- {apiGroups: [extensions.gardener.cloud], resources: [clusters], verbs: [list, watch]}
{{- end }}
{{- if include "machinist.apis" . | fromJsonArray | has "cluster-api" }}
# A provider's CRD has a label that says which of its versions keeps the contract.
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get]}
# To see whether Cluster API's own core is installed.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [machines.cluster.x-k8s.io, clusters.cluster.x-k8s.io]
  verbs: [list, watch]
- {apiGroups: [admissionregistration.k8s.io], resources: [validatingwebhookconfigurations], verbs: [list, watch]}
{{- end }}
{{- if include "machinist.apis" . | fromJsonArray | has "provisioner" }}
- {apiGroups: [karpenter.sh], resources: [provisioners], verbs: [get, list, watch, patch]}
- {apiGroups: [karpenter.sh], resources: [machines], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [karpenter.sh], resources: [provisioners/status, machines/status], verbs: [patch]}
- {apiGroups: [karpenter.sh], resources: [provisioners/finalizers], verbs: [update]}
{{- end }}
{{- if include "machinist.apis" . | fromJsonArray | has "nodepool" }}
- {apiGroups: [karpenter.sh], resources: [nodepools], verbs: [get, list, watch, patch]}
- {apiGroups: [karpenter.sh], resources: [nodeclaims], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [karpenter.sh], resources: [nodeoverlays], verbs: [get, list, watch]}
- {apiGroups: [karpenter.sh], resources: [nodepools/status, nodeclaims/status, nodeoverlays/status], verbs: [patch]}
- {apiGroups: [karpenter.sh], resources: [nodepools/finalizers], verbs: [update]}
- {apiGroups: [machinist.dev], resources: [nodeclasses], verbs: [get, list, watch, patch]}
- {apiGroups: [machinist.dev], resources: [nodeclasses/status], verbs: [patch]}
{{- end }}
# To see that Machines are being deleted only because a CRD is.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames:
    [machines.machine.sapcloud.io, machinesets.machine.sapcloud.io, machinedeployments.machine.sapcloud.io,
     machines.karpenter.sh, provisioners.karpenter.sh, nodeclaims.karpenter.sh, nodepools.karpenter.sh]
  verbs: [get]
{{- if has "*" .Values.controllers }}
- {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list]}
{{- end }}
{{- end }}

{{- define "machinist.rules.nodes" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
# To start a pod's successor first, and to let a pod past a new Node's reservation.
- {apiGroups: [""], resources: [pods], verbs: [patch]}
- {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
- {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [get, list, watch, delete]}
# To know where an evicted or pending pod has room.
- {apiGroups: [""], resources: [namespaces, persistentvolumeclaims], verbs: [list, watch]}
- {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [list, watch]}
- {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, csidrivers, csistoragecapacities], verbs: [list, watch]}
{{- if include "machinist.hasPools" . }}
# To tell pending pods why they get no machine.
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers], verbs: [get, list, watch]}
- {apiGroups: [autoscaling.x-k8s.io], resources: [capacitybuffers/status], verbs: [patch]}
- {apiGroups: [""], resources: [podtemplates], verbs: [list, watch]}
{{- end }}
{{- end }}

{{- define "machinist.rules.autoscaler" }}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create]}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ include "machinist.statusName" . | quote }}], verbs: [get, patch]}
{{- end }}

{{- define "machinist.rules.tokens" }}
- {apiGroups: [""], resources: [secrets], verbs: [get, create, delete]}
{{- end }}

{{/* These two are for a NodeClass with join.kubeadm: where to join, and whether a cloud-controller-manager runs. */}}
{{- define "machinist.rules.cluster-info" }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get]}
{{- end }}

{{- define "machinist.rules.cloud-controller" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [cloud-controller-manager], verbs: [get]}
{{- end }}

{{- define "machinist.rules.kubelets" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, create, patch]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
- {apiGroups: [""], resources: [nodes/status, pods/status], verbs: [patch]}
{{- end }}

{{- define "machinist.rules.heartbeats" }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
{{- end }}
