# Runs the scripts against the mock of Windows.

$ErrorActionPreference = 'Stop'
. (Join-Path $PSScriptRoot windows.ps1)

$Scripts = Split-Path $PSScriptRoot
$Scratch = [IO.Directory]::CreateTempSubdirectory().FullName
$script:Failures = 0

# Spaces and wildcard characters, as in a folder that a browser has named.
function New-Package {
    $folder = [IO.Directory]::CreateDirectory("$Scratch/ibbus [$(New-Guid)] (1)").FullName
    'ibbus.inf', 'ibbus.sys' | ForEach-Object { Set-Content -LiteralPath "$folder/$_" $_ }
    $folder
}

function Install-Package([string] $Folder = $Package) { & "$Scripts/install.ps1" -Package $Folder }
function Uninstall-Package { & "$Scripts/uninstall.ps1" }
function Get-BusCount { @($Windows.Devices | Where-Object InstanceId -Like 'ROOT\SYSTEM\*').Count }

function Assert-Equal([object] $Actual, [object] $Expected) {
    if ("$Actual" -cne "$Expected") { throw "expected`n$Expected`nbut got`n$Actual" }
}

function Assert-Match([object] $Actual, [string[]] $Patterns) {
    $Patterns | Where-Object { "$Actual" -notmatch $_ } | ForEach-Object { throw "no '$_' in: $Actual" }
}

function Assert-Failure([scriptblock] $Action, [string[]] $Patterns) {
    $message = try { $null = & $Action; 'success' } catch { "$_" }
    Assert-Match $message $Patterns
}

function Test-Case([string] $Title, [scriptblock] $Case) {
    Reset-Windows
    $script:Package = New-Package
    try { $null = & $Case; "ok      $Title" } catch { $script:Failures++; "FAILED  ${Title}: $_`n$($_.ScriptStackTrace)" }
}

Test-Case 'install signs, trusts and adds a device, and keeps no private key' {
    Assert-Match (Install-Package) Signed, vstat
    Assert-Equal (Get-BusCount) 1
    Assert-Equal (@($Windows.Certificates.Keys) -like '*\My\*') ''
}

Test-Case 'a second install changes nothing' {
    Install-Package
    $before = Get-Snapshot
    Assert-Match (Install-Package) 'signed already'
    Assert-Equal (Get-Snapshot) $before
}

Test-Case 'a new package updates the device, and uninstall removes both and only those' {
    $before = Get-Snapshot
    Install-Package
    Install-Package (New-Package)
    Assert-Equal (Get-BusCount) 1
    1..2 | ForEach-Object { Assert-Equal (Uninstall-Package) 'Removed.'; Assert-Equal (Get-Snapshot) $before }
}

Test-Case 'a signed package needs no signing tools, and trust that was there stays' {
    & "$Scripts/sign.ps1" -Package $Package
    Import-Certificate "$Package/ibbus.cer" 'Cert:\LocalMachine\Root'
    $before, $Windows.Missing = (Get-Snapshot), @('signtool.exe', 'inf2cat.exe')
    Install-Package
    Uninstall-Package
    Assert-Equal (Get-Snapshot) $before
}

Test-Case 'a rebuilt driver in a signed package is signed again' {
    Install-Package
    Set-Content -LiteralPath "$Package/ibbus.sys" rebuilt
    Assert-Match (Install-Package) 'Signed the package'
}

$Obstacles = [ordered] @{
    'Run as administrator' = { $Windows.Integrity = 8192 }
    'bcdedit /set testsigning on' = { $Windows.Registry[$Control].SystemStartOptions = ' NOEXECUTE=OPTIN' }
    'Secure Boot is on.*Turn it off' = { $Windows.Registry["$Control\SecureBoot\State"] = @{ UEFISecureBootEnabled = 1 } }
    'build 19045.*Windows 11' = { $Windows.Registry[$Version].CurrentBuildNumber = '19045' }
    'Use an x64' = { $Windows.Registry["$Control\Session Manager\Environment"].PROCESSOR_ARCHITECTURE = 'ARM64' }
    'devcon.exe.*WDK' = { $Windows.Missing += 'devcon.exe' }
    'inf2cat.exe.*WDK' = { $Windows.Missing += 'inf2cat.exe' }
    'ibbus.sys is not in' = { [IO.File]::Delete("$Package/ibbus.sys") }
    'own ibbus.sys is running' = { $Windows.Running = $true }
}
foreach ($fix in $Obstacles.Keys) {
    Test-Case "install refuses, and says: $fix" {
        & $Obstacles[$fix]
        $before = Get-Snapshot
        Assert-Failure { Install-Package } $fix
        Assert-Equal (Get-Snapshot) $before
    }
}

Test-Case 'all obstacles are named at once' {
    $Obstacles.Values | ForEach-Object { & $_ }
    Assert-Failure { Install-Package } @($Obstacles.Keys)
}

Test-Case 'uninstall refuses without elevation' {
    Install-Package
    $Windows.Integrity = 8192
    Assert-Failure { Uninstall-Package } 'Run as administrator'
    Assert-Equal (Get-BusCount) 1
}

foreach ($tool in 'signtool', 'inf2cat', 'devcon', 'pnputil', 'sc') {
    Test-Case "a failure of $tool is shown, and a second try leaves nothing" {
        $before, $Windows.Failing = (Get-Snapshot), $tool
        Assert-Failure { Install-Package; Uninstall-Package } "$tool is broken"
        $Windows.Failing = ''
        Install-Package
        Uninstall-Package
        Assert-Equal (Get-Snapshot) $before
    }
}

Test-Case 'a device that did not start is explained' {
    $Windows.Problem = 52
    Assert-Failure { Install-Package } 'code 52.*signature'
}

Test-Case 'a restart is asked for' {
    $Windows.Restart = $true
    Assert-Match (Install-Package) Restart
    Assert-Match (Uninstall-Package) Restart
}

Test-Case 'a tool is found in the newest WDK' {
    ${env:ProgramFiles(x86)} = $Scratch
    foreach ($kit in '10.0.22621.0', '10.0.26100.0') {
        Set-Content "$([IO.Directory]::CreateDirectory("$Scratch/Windows Kits/10/Tools/$kit/x64"))/devcon.exe" ''
    }
    $Windows.Missing = @('devcon.exe')
    . "$Scripts/common.ps1"
    Assert-Match (Find-Tool devcon.exe) 26100
}

[IO.Directory]::Delete($Scratch, $true)
exit $script:Failures
