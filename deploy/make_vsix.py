"""Packs the extension in deploy/vscode as VS Code installs it.

make_vsix.py VERSION FOLDER
"""

import json
import sys
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

TOP = Path(__file__).resolve().parents[1]
SOURCE = TOP / "deploy/vscode"

CONTENT_TYPES = """<?xml version="1.0" encoding="utf-8"?>
<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">
  <Default Extension=".js" ContentType="application/javascript"/>
  <Default Extension=".json" ContentType="application/json"/>
  <Default Extension=".md" ContentType="text/markdown"/>
  <Default Extension=".txt" ContentType="text/plain"/>
  <Default Extension=".vsixmanifest" ContentType="text/xml"/>
</Types>
"""

MANIFEST = """<?xml version="1.0" encoding="utf-8"?>
<PackageManifest Version="2.0.0" xmlns="http://schemas.microsoft.com/developer/vsx-schema/2011">
  <Metadata>
    <Identity Language="en-US" Id="{name}" Version="{version}" Publisher="{publisher}"/>
    <DisplayName>{displayName}</DisplayName>
    <Description xml:space="preserve">{description}</Description>
  </Metadata>
  <Installation><InstallationTarget Id="Microsoft.VisualStudio.Code"/></Installation>
  <Dependencies/>
  <Assets>
    <Asset Type="Microsoft.VisualStudio.Code.Manifest" Path="extension/package.json" Addressable="true"/>
    <Asset Type="Microsoft.VisualStudio.Services.Content.Details" Path="extension/README.md" Addressable="true"/>
  </Assets>
</PackageManifest>
"""


def make_vsix(version: str, folder: str) -> None:
    package = {**json.loads((SOURCE / "package.json").read_bytes()), "version": version}
    texts = {key: escape(value) for key, value in package.items() if isinstance(value, str)}
    files = {
        "[Content_Types].xml": CONTENT_TYPES.encode(),
        "extension.vsixmanifest": MANIFEST.format(**texts).encode(),
        "extension/package.json": json.dumps(package, indent=2).encode(),
        **{f"extension/{name}": (SOURCE / name).read_bytes() for name in ("extension.js", "README.md")},
        **{f"extension/{licence.name}.txt": licence.read_bytes() for licence in sorted(TOP.glob("LICENSE-*"))},
    }
    with zipfile.ZipFile(Path(folder) / f"rankrun-{version}.vsix", "w") as vsix:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            vsix.writestr(entry, data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    make_vsix(*sys.argv[1:])
