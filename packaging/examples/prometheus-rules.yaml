# Alert rules for ngnd's metrics, which ngn-alerts(7) describes.
# Name this file under rule_files in prometheus.yml, and call the scrape job "ngnd".
groups:
  - name: ngnd
    rules:
      - alert: NgnDown
        # A stopped scheduler cannot be scraped; `ngn metrics` reports it as ngn_up 0.
        expr: up{job="ngnd"} == 0 or ngn_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ngnd is not scheduling on {{ $labels.instance }}"

      - alert: NgnInTrouble
        expr: ngn_troubles > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "ngnd has a health error on {{ $labels.instance }}; see ngn status"

      - alert: NgnDefinitionRejected
        expr: ngn_definitions_rejected + ngn_sources_failing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Definitions do not load on {{ $labels.instance }}; see ngn status"

      - alert: NgnTaskFailing
        # This and the next three end when the fault is acknowledged with `ngn ack`.
        expr: ngn_task_fault{fault="failing"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} is failing on {{ $labels.instance }}"

      - alert: NgnTaskBehind
        expr: ngn_task_fault{fault="behind"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} is behind on {{ $labels.instance }}: a fire was dropped"

      - alert: NgnTaskStale
        # For the tasks that set notify.stale.
        expr: ngn_task_fault{fault="stale"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.task }} is stale on {{ $labels.instance }}: it has not succeeded in time"

      - alert: NgnTaskFault
        # Any other fault, such as a run that has outlasted its next fire.
        expr: ngn_task_fault{fault!~"rejected|failing|behind|stale"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.task }} is {{ $labels.fault }} on {{ $labels.instance }}"

      - alert: NgnTaskStillPaused
        expr: ngn_task_paused == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.task }} has been paused for a day on {{ $labels.instance }}"

      - alert: NgnStartsLate
        expr: ngn_start_delay_median_seconds > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Runs start {{ $value | humanizeDuration }} late on {{ $labels.instance }}"
