<#
.SYNOPSIS
Installs ibbus with its software adapter, or updates the driver of the device that exists.

.DESCRIPTION
Checks the machine first, and changes nothing unless all is well. Then signs the package if need
be, trusts its certificate, and runs devcon. uninstall.ps1 undoes it all.

.PARAMETER Package
The folder that holds ibbus.inf and ibbus.sys. The default is this script's.
#>
[CmdletBinding()]
param([string] $Package)

. (Join-Path $PSScriptRoot common.ps1)
$Package = if ($Package) { Convert-Path -LiteralPath $Package } else { $PSScriptRoot }

$Remedies = @{
    10 = 'The driver refused to start it. Its reason is in the kernel debugger.'
    37 = 'DriverEntry failed. Its reason is in the kernel debugger.'
    38 = 'The old driver is still loaded. Close the programs that use it, or restart.'
    39 = 'Windows could not load ibbus.sys. See the CodeIntegrity event log, and turn off memory integrity.'
    52 = 'Windows refused the signature. Delete ibbus.cat, and run this again.'
}

Assert-NoProblem @(
    Get-ElevationProblem
    Get-MachineProblem
    Get-FileProblem $Package
    Get-ToolProblem devcon.exe
    if (-not (Get-Signer $Package)) { Get-ToolProblem signtool.exe, inf2cat.exe }
    # Ours is the service ibbusrs, but Windows loads only one file of a name.
    if (Get-Service ibbus -ErrorAction Ignore | Where-Object Status -NE Stopped) {
        "Mellanox's own ibbus.sys is running. Disable its adapter, or use another machine."
    }
)

& (Join-Path $PSScriptRoot sign.ps1) -Package $Package
$signer = Get-Signer $Package
$certificateFile = Join-Path $Package ibbus.cer
foreach ($store in $TrustStores | Where-Object { -not (Test-Path "$_\$($signer.Thumbprint)") }) {
    $null = Export-Certificate -Cert $signer -FilePath $certificateFile
    $null = Import-Certificate -FilePath $certificateFile -CertStoreLocation $store
    (Get-Item "$store\$($signer.Thumbprint)").FriendlyName = $TrustMark
}

# Each "devcon install" would add one more device. Exit code 1 asks for a restart.
$verb = if (Get-BusDevice) { 'update' } else { 'install' }
if (Invoke-Program (Find-Tool devcon.exe) $verb, (Join-Path $Package ibbus.inf), $HardwareId -Accept 0, 1) {
    return 'Installed. Restart Windows to start the driver.'
}
foreach ($device in Get-BusDevice) {
    $code = [int] (Get-PnpDeviceProperty -InstanceId $device.InstanceId -KeyName DEVPKEY_Device_ProblemCode).Data
    if ($code) { throw "The device has problem code $code. $($Remedies[$code]) See install.md." }
}
'Installed. Run .\vstat.exe to see the ports.'
