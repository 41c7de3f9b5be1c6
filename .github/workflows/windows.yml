# Builds the test-signed package with the WDK, as docs/install.md describes. `.ci/run` has the
# checks that run on Linux.
name: Windows

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  package:
    # This image comes with the WDK, LLVM and PSScriptAnalyzer.
    runs-on: windows-2022
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Install Rust and cargo-make
        run: rustup default 1.95.0 && cargo install --locked --no-default-features --features tls-native cargo-make

      - name: Build, run InfVerif on both INFs, make the catalog and test-sign
        run: cargo make

      - name: Lint the scripts
        run: |
          # common.ps1 sets variables for the scripts that load it.
          Invoke-ScriptAnalyzer scripts -Severity Warning, Error -ExcludeRule PSUseDeclaredVarsMoreThanAssignments -EnableExit

      - name: Check that the scripts accept the signature, in Windows PowerShell
        shell: powershell
        run: |
          $answer = target\release\ibbus_package\sign.ps1
          if ($answer -notmatch 'signed already') { throw $answer }

      - uses: actions/upload-artifact@v4
        with:
          name: ibbus-x64-release
          path: target/release/ibbus_package
          if-no-files-found: error
