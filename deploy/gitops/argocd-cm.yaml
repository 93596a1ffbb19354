# A patch for Argo CD's ConfigMap: kubectl patch --namespace argocd configmap argocd-cm --patch-file argocd-cm.yaml
data:
  resource.customizations.health.machine.sapcloud.io_MachineDeployment: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "Waiting for machinist to see the change"}
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local progressing = conditions.Progressing or {}
    local failure = conditions.ReplicaFailure or conditions.Protected
    if failure then
      return {status = "Degraded", message = failure.message}
    elseif progressing.status == "False" then
      return {status = "Degraded", message = progressing.message}
    elseif obj.spec.paused then
      return {status = "Suspended", message = progressing.message}
    elseif progressing.reason ~= "NewMachineSetAvailable" then
      return {status = "Progressing", message = progressing.message}
    elseif (status.availableReplicas or 0) < (obj.spec.replicas or 0) then
      return {status = "Progressing", message = "Waiting for machines to be available"}
    end
    return {status = "Healthy", message = progressing.message}
