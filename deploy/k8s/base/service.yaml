# Headless: DNS lists the ready pods, and clients spread their calls over them. A cluster IP would
# hold each connection to one pod.
apiVersion: v1
kind: Service
metadata:
  name: warpline
  namespace: warpline
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: warpline
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
