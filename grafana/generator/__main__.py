from grafana.generator.files import OUTPUT_DIRECTORY, render

for name, content in render().items():
    (OUTPUT_DIRECTORY / name).write_text(content)
    print(f"Wrote {OUTPUT_DIRECTORY / name}")
