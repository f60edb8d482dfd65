apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-front
spec:
  replicas: 1  # it holds the queue, and its volume has one writer
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: headrace-front}
  template:
    metadata:
      labels: {app: headrace-front}
    spec:
      terminationGracePeriodSeconds: 135  # --shutdown-timeout, and time to close
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: front
          image: headrace-front
          args:
            - serve
            - $(MODEL)
            - --config=/etc/headrace-config/headrace.toml
            - --host=0.0.0.0
            - --replicas=0
            - --accept-workers=tcp://0.0.0.0:8001
            - --link-key=/etc/headrace/front.key
            - --shutdown-timeout=120
            - --max-storage-bytes=64G
            - --log-format=json
          envFrom:
            - configMapRef: {name: headrace}
          ports:
            - {name: http, containerPort: 8000}
            - {name: workers, containerPort: 8001}
          # Not /health. With no worker, requests must still reach the queue, and workers the front.
          readinessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/headrace}
            - {name: link-key, mountPath: /etc/headrace, readOnly: true}
            - {name: config, mountPath: /etc/headrace-config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: headrace-front}}
        - {name: tmp, emptyDir: {}}
        - {name: config, secret: {secretName: headrace-config}}  # it holds the API keys
        - name: link-key
          secret: {secretName: headrace-link-keys, items: [{key: front.key, path: front.key}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-front
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 80Gi}  # --max-storage-bytes, stored responses and the databases
---
apiVersion: v1
kind: Service
metadata:
  name: headrace-front
spec:
  selector: {app: headrace-front}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: workers, port: 8001, targetPort: workers}
