from grafana.generator.files import DASHBOARDS, render

for name, content in render().items():
    (DASHBOARDS / name).write_text(content)
    print(f"Wrote {DASHBOARDS / name}")
