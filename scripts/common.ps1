# What sign.ps1, install.ps1 and uninstall.ps1 share. It must run in Windows PowerShell 5.1.

Set-StrictMode -Version 3.0
$ErrorActionPreference = 'Stop'

$HardwareId = 'root\ibbus'
$TrustStores = 'Cert:\LocalMachine\Root', 'Cert:\LocalMachine\TrustedPublisher'
# Marks the certificates that install.ps1 added, which are the only ones that uninstall.ps1 removes.
$TrustMark = 'ibbus test signing'
$OldestBuild = 20348

# Runs a program and returns its exit code, which must be one of $Accept.
function Invoke-Program([string] $Program, [string[]] $Arguments, [int[]] $Accept = 0) {
    $output = & $Program @Arguments
    if ($LASTEXITCODE -notin $Accept) {
        throw "$Program $Arguments failed with exit code ${LASTEXITCODE}:`n$($output -join "`n")"
    }
    $LASTEXITCODE
}

# Takes a key as reg.exe writes it. Returns nothing if the key or the value is missing.
function Get-RegistryValue([string] $Key, [string] $Name) {
    $values = Get-ItemProperty -LiteralPath ($Key -replace '^HKLM', 'HKLM:') -ErrorAction Ignore
    if ($values -and $values.PSObject.Properties[$Name]) { $values.$Name }
}

# Looks on the path, beside the scripts, and in the newest WDK.
function Find-Tool([string] $Name) {
    $command = Get-Command $Name -ErrorAction Ignore
    if ($command) { return $Name }
    $beside = Join-Path $PSScriptRoot $Name
    if (Test-Path -LiteralPath $beside) { return $beside }
    $kit = "${env:ProgramFiles(x86)}/Windows Kits/10"
    foreach ($folder in 'bin/*/x64', 'bin/*/x86', 'Tools/*/x64', 'Tools/x64') {
        $found = @(Get-Item "$kit/$folder/$Name" -ErrorAction Ignore | Sort-Object FullName)
        if ($found) { return $found[-1].FullName }
    }
}

function Get-ToolProblem([string[]] $Names) {
    foreach ($name in $Names | Where-Object { -not (Find-Tool $_) }) {
        "$name was not found. Install the Windows SDK and the WDK, or put it on the path."
    }
}

function Get-ElevationProblem {
    # The high and system integrity levels have the same SIDs in every language.
    if (-not (whoami.exe /groups | Select-String 'S-1-16-(12288|16384)\b')) {
        'This prompt is not elevated. Start PowerShell with "Run as administrator".'
    }
}

# What would keep this boot of Windows from loading a test-signed ibbus.sys.
function Get-MachineProblem {
    $control = 'HKLM\SYSTEM\CurrentControlSet\Control'
    $build = [int] (Get-RegistryValue 'HKLM\SOFTWARE\Microsoft\Windows NT\CurrentVersion' CurrentBuildNumber)
    if ($build -lt $OldestBuild) {
        "This is Windows build $build, which lacks KMDF 1.33. Use Windows 11 or Windows Server 2022."
    }
    if ((Get-RegistryValue "$control\Session Manager\Environment" PROCESSOR_ARCHITECTURE) -ne 'AMD64') {
        'The driver is built for x64. Use an x64 machine.'
    }
    if (Get-RegistryValue "$control\SecureBoot\State" UEFISecureBootEnabled) {
        "Secure Boot is on, and forbids test signing. Turn it off in the firmware or the virtual machine's settings."
    }
    # bcdedit shows the next boot, in the user's language. This is the present one.
    if ("$(Get-RegistryValue $control SystemStartOptions)" -notmatch '\bTESTSIGNING\b') {
        'Test signing is off. Run "bcdedit /set testsigning on", and restart.'
    }
}

function Get-FileProblem([string] $Package) {
    foreach ($name in 'ibbus.inf', 'ibbus.sys') {
        if (-not (Test-Path -LiteralPath (Join-Path $Package $name))) {
            "$name is not in $Package. Unpack the whole zip, or name its folder with -Package."
        }
    }
}

# Reports all problems at once, so that one restart can fix them all.
function Assert-NoProblem([string[]] $Problems) {
    if ($Problems) { throw "Nothing was changed, because:`n- $($Problems -join "`n- ")" }
}

# The certificate that signed both the driver and its catalog, if there is one.
function Get-Signer([string] $Package) {
    $signers = @(foreach ($name in 'ibbus.sys', 'ibbus.cat') {
            $path = Join-Path $Package $name
            if (Test-Path -LiteralPath $path) {
                $signature = Get-AuthenticodeSignature -LiteralPath $path
                # Windows also reports a signature for a file that an installed catalog lists.
                if ($signature.SignatureType -ne 'Catalog' -or $name -eq 'ibbus.cat') {
                    $signature.SignerCertificate | Where-Object { $_ }
                }
            }
        })
    if ($signers.Count -eq 2 -and $signers[0].Thumbprint -eq $signers[1].Thumbprint) { $signers[0] }
}

function Get-BusDevice {
    Get-PnpDevice | Where-Object { $_.HardwareID -contains $HardwareId }
}
