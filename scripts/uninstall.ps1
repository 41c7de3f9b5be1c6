<#
.SYNOPSIS
Removes ibbus: its devices, driver packages, service, settings and certificates.

.DESCRIPTION
Leaves test signing on. Needs only what comes with Windows, and can be run again after a failure.
#>
[CmdletBinding()]
param()

. (Join-Path $PSScriptRoot common.ps1)

$RestartRequired = 3010
$NoSuchService = 1060
$MarkedForDeletion = 1072

function Get-Parent([string] $InstanceId) {
    Get-PnpDeviceProperty -InstanceId $InstanceId -KeyName DEVPKEY_Device_Parent |
        Where-Object { $_.PSObject.Properties['Data'] } | ForEach-Object Data
}

Assert-NoProblem @(Get-ElevationProblem)

$buses = @(Get-BusDevice | ForEach-Object InstanceId)
# Windows would keep the ports' child devices as hidden ones.
$children = @(Get-PnpDevice | ForEach-Object InstanceId | Where-Object { $_ -like 'IBA\*' -and (Get-Parent $_) -in $buses })
$packages = @(Get-WindowsDriver -Online | Where-Object ProviderName -EQ ibbus | ForEach-Object Driver)
$results = @(
    foreach ($device in $children + $buses) {
        Invoke-Program pnputil.exe /remove-device, $device -Accept 0, $RestartRequired
    }
    foreach ($package in $packages) {
        Invoke-Program pnputil.exe /delete-driver, $package, /uninstall -Accept 0, $RestartRequired
    }
)

$null = Invoke-Program sc.exe delete, ibbusrs -Accept 0, $NoSuchService, $MarkedForDeletion

foreach ($store in $TrustStores) {
    Get-ChildItem $store | Where-Object FriendlyName -EQ $TrustMark |
        ForEach-Object { Remove-Item -Path "$store\$($_.Thumbprint)" }
}

if ($RestartRequired -in $results) { 'Removed. Restart Windows to finish.' } else { 'Removed.' }
