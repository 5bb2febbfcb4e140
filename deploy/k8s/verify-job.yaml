# Runs the three core jobs against the Service, and shows what any client pod needs.
apiVersion: batch/v1
kind: Job
metadata:
  name: warpline-verify
  namespace: warpline
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      nodeSelector:
        kubernetes.io/arch: amd64  # The image's.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: verify
          image: warpline
          command: [warpline, verify]
          env:
            - {name: WARPLINE_TARGET, value: "dns:///warpline:50051"}
            - {name: WARPLINE_TLS_CA, value: /etc/warpline/tls/ca.crt}
            - {name: WARPLINE_TLS_CERT, value: /etc/warpline/tls/tls.crt}
            - {name: WARPLINE_TLS_KEY, value: /etc/warpline/tls/tls.key}
            # NVIDIA's base image asks for every GPU on the node.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: tls, mountPath: /etc/warpline/tls, readOnly: true}
      volumes:
        - name: tls
          secret:
            secretName: warpline-client-tls
            defaultMode: 0440
