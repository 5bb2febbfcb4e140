# Any GPU of compute capability 8.0 or more. The server sizes its store from the card that it gets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/gpu]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: warpline, namespace: warpline}
      spec:
        template:
          spec:
            affinity:
              nodeAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  nodeSelectorTerms:
                    - matchExpressions:
                        - {key: nvidia.com/gpu.compute.major, operator: Gt, values: ["7"]}
            containers:
              - name: server
                env: [{name: MAX_WEIGHTS_BYTES, value: auto}]
                # Nodes with one small GPU often have only 4 cores.
                resources:
                  requests: {cpu: "3"}
