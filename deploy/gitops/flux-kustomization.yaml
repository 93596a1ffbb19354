# A patch for the Flux Kustomization that applies your MachineDeployments. It needs Flux 2.5.
# Flux itself first waits for status.observedGeneration.
spec:
  wait: true
  healthCheckExprs:
    - apiVersion: machine.sapcloud.io/v1alpha1
      kind: MachineDeployment
      failed: >-
        has(status.conditions) && status.conditions.exists(c,
        c.type in ['ReplicaFailure', 'Protected'] || c.type == 'Progressing' && c.status == 'False')
      current: >-
        has(status.conditions)
        && status.conditions.exists(c, c.type == 'Available' && c.status == 'True')
        && status.conditions.exists(c, c.type == 'Progressing' && c.reason in ['NewMachineSetAvailable', 'DeploymentPaused'])
